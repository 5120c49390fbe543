"""Small seeded models of transformers, saved as a user's would be. This imports torch: see Project.python."""

import json
from pathlib import Path

import tokenizers
import torch
import transformers

WORDS = ["<pad>", "</s>", "<unk>", *(f"w{number}" for number in range(61))]
TEXTS = ["w5 w9 w33 w2 w17 w40", "w21 w8 w50"]
"""Of two lengths, so that one is padded."""
STEPS = 10

LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
TEXT = {"vocab_size": len(WORDS), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
LLAMA = {**LAYERS, **TEXT, "num_key_value_heads": 1, "max_position_embeddings": 64, "initializer_range": 0.2}
T5 = {**TEXT, "d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
BART = {
    **TEXT,
    **dict.fromkeys(("encoder_layers", "decoder_layers", "encoder_attention_heads", "decoder_attention_heads"), 2),
    **dict.fromkeys(("d_model", "encoder_ffn_dim", "decoder_ffn_dim"), 32),
    "decoder_start_token_id": 2,
    "max_position_embeddings": 64,
    "init_std": 0.3,
}
BERT = {**LAYERS, **TEXT, "max_position_embeddings": 24, "initializer_range": 0.2}
GENERATORS = {
    "llama": ("LlamaForCausalLM", LLAMA),
    "mistral": ("MistralForCausalLM", {**LLAMA, "sliding_window": 4}),
    "gpt2": ("GPT2LMHeadModel", {**LLAMA, "n_inner": 48, "tie_word_embeddings": False}),
    "t5": ("T5ForConditionalGeneration", {**T5, "initializer_factor": 1.5}),
    "bart": ("BartForConditionalGeneration", {**BART, "forced_eos_token_id": None, "tie_word_embeddings": False}),
}
_CAUSE_REPEATS = ("EncDecAttention.o.weight", "encoder_attn.out_proj.weight", "shared.weight")
"""Where these weights are large, a random model says one token over and over."""
_LEAST_LEAD = 0.03
"""By how many deviations of the logits the best token must lead, so that no rounding in fp16 picks another."""


def model(class_name, seed=0, **settings):
    torch.manual_seed(seed)
    loader = getattr(transformers, class_name)
    return loader(loader.config_class(**settings)).eval()


def tokenizer(*input_names):
    """It splits at spaces. Of a pair, the second text has the token type 1."""
    words = tokenizers.models.WordLevel({word: number for number, word in enumerate(WORDS)}, unk_token="<unk>")
    core = tokenizers.Tokenizer(words)
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    core.post_processor = tokenizers.processors.TemplateProcessing(single="$A", pair="$A $B:1")
    names = list(input_names or ("input_ids", "attention_mask"))
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, model_input_names=names, **special)


def save(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return str(folder)


def save_generator(name):
    """Save a model in the folder `name`, with what `generate` makes of TEXTS in expected.json. Returns those tokens.

    The seed is the first whose tokens vary, and are each well ahead of the next best.
    """
    class_name, settings = GENERATORS[name]
    words = tokenizer()
    for seed in range(200):
        made = model(class_name, seed, **settings)
        made.generation_config.suppress_tokens = [0, 1, 2]
        for path, weight in made.named_parameters():
            if path.endswith(_CAUSE_REPEATS):
                weight.data *= 0.2
        words.padding_side = "right" if made.config.is_encoder_decoder else "left"
        inputs = words(TEXTS, padding=True, return_tensors="pt")
        result = made.generate(**inputs, max_new_tokens=STEPS, output_scores=True, return_dict_in_generate=True)
        logits = torch.stack(result.scores)[..., 3:]
        best, second = logits.topk(2).values.unbind(-1)
        tokens = result.sequences[:, -len(logits) :]
        is_varied = all(len(row.unique()) > 3 for row in tokens)
        if is_varied and (best - second).min() > _LEAST_LEAD * logits.std():
            save(name, made, words)
            expected = {"tokens": tokens.tolist(), "texts": words.batch_decode(tokens), "given": TEXTS}
            Path(name, "expected.json").write_text(json.dumps(expected))
            return tokens.tolist()
    raise AssertionError(f"no seed gives {name} varied tokens with a clear lead")
