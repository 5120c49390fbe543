# Three models that generate text, as `enginebuild init NAME --add` writes them. greedy.py runs their engines.
version: 1
defaults: {precisions: [fp16]}

models:
  distilgpt2:
    huggingface: {repo: distilbert/distilgpt2, class: GPT2LMHeadModel, task: decoder}
    inputs:
      input_ids: {dtype: int64, shape: [batch, new], range: [0, 50256]}
      attention_mask: {dtype: int64, shape: [batch, past+new], range: [1, 1]}
      past.{0..5}.{key,value}: {dtype: float32, shape: [batch, 12, past, 64]}
    outputs: [logits, "present.{0..5}.{key,value}"]
    profiles:
      default: {batch: [1, 1, 4], new: [1, 1, 256], past: [0, 128, 768]}

  t5-small-encoder:
    huggingface: {repo: google-t5/t5-small, class: T5ForConditionalGeneration, task: encoder}
    inputs:
      input_ids: {dtype: int64, shape: [batch, tokens], range: [0, 32127]}
      attention_mask: {dtype: int64, shape: [batch, tokens], range: [1, 1]}
    outputs: [last_hidden_state, "cross.{0..5}.{key,value}"]
    profiles:
      default: {batch: [1, 1, 4], tokens: [1, 128, 512]}

  t5-small-decoder:
    huggingface: {repo: google-t5/t5-small, class: T5ForConditionalGeneration, task: decoder}
    inputs:
      input_ids: {dtype: int64, shape: [batch, new], range: [0, 32127]}
      encoder_attention_mask: {dtype: int64, shape: [batch, tokens], range: [1, 1]}
      cross.{0..5}.{key,value}: {dtype: float32, shape: [batch, 8, tokens, 64]}
      past.{0..5}.{key,value}: {dtype: float32, shape: [batch, 8, past, 64]}
    outputs: [logits, "present.{0..5}.{key,value}"]
    profiles:
      default: {batch: [1, 1, 4], new: [1, 1, 16], tokens: [1, 128, 512], past: [0, 128, 1008]}

  whisper-tiny-encoder:
    huggingface: {repo: openai/whisper-tiny, class: WhisperForConditionalGeneration, task: encoder}
    inputs:
      input_features: {dtype: float32, shape: [batch, 80, 3000]}
    outputs: [last_hidden_state, "cross.{0..3}.{key,value}"]
    profiles:
      default: {batch: [1, 1, 4]}

  whisper-tiny-decoder:
    huggingface: {repo: openai/whisper-tiny, class: WhisperForConditionalGeneration, task: decoder}
    inputs:
      input_ids: {dtype: int64, shape: [batch, new], range: [0, 51864]}
      cross.{0..3}.{key,value}: {dtype: float32, shape: [batch, 6, 1500, 64]}
      past.{0..3}.{key,value}: {dtype: float32, shape: [batch, 6, past, 64]}
    outputs: [logits, "present.{0..3}.{key,value}"]
    profiles:
      default: {batch: [1, 1, 4], new: [1, 1, 16], past: [0, 128, 432]}
