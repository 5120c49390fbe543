"""Hold a published graph against its model's own library, on real inputs. This imports torch: see Project.python.

speech.flac was made by espeak-ng, and says "The weather is very nice today, so we will go for a walk."
"""

from pathlib import Path

import numpy as np
import torch
import transformers

from tests.by_name.graphs import Graph, greedy

SPEECH = str(Path(__file__).with_name("speech.flac"))
QUESTION = "How many people live in Berlin?"
PASSAGES = [
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "Berlin is well known for its museums.",
    "A cat sat on the mat.",
]
FP16 = 0.02
"""The relative L2 error that `make` allows fp16."""


def assert_close(actual, expected):
    expected = np.asarray(expected)
    assert actual.shape == expected.shape
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    print(f"relative L2 error {error:.2g}")
    assert error < FP16


def tokenised(repo, *texts):
    return dict(transformers.AutoTokenizer.from_pretrained(repo)(*texts, padding=True, return_tensors="np"))


def photograph():
    import skimage.data
    from PIL import Image

    return Image.fromarray(skimage.data.chelsea())


def embeddings(repo, name):
    from sentence_transformers import SentenceTransformer

    actual = Graph(name)(tokenised(repo, PASSAGES))["embedding"]
    assert_close(actual, SentenceTransformer(repo, device="cpu").encode(PASSAGES))


def reranker(repo, name):
    pipeline = transformers.pipeline("text-classification", repo, function_to_apply="none", device="cpu")
    expected = [[each["score"]] for each in pipeline([{"text": QUESTION, "text_pair": text} for text in PASSAGES])]
    actual = Graph(name)(tokenised(repo, [QUESTION] * len(PASSAGES), PASSAGES))["logits"]
    assert_close(actual, expected)
    assert actual[0, 0] > 8 > 0 > actual[1, 0]


def sentiment(repo, name):
    texts = ["A gorgeous, witty and moving film.", "Dull.", "I have seen worse, but not often."]
    pipeline = transformers.pipeline("text-classification", repo, function_to_apply="none", top_k=None, device="cpu")
    expected = [[each["score"] for each in sorted(row, key=lambda each: each["label"])] for row in pipeline(texts)]
    inputs = tokenised(repo, texts)
    inputs.pop("token_type_ids", None)  # this repository names BERT's tokenizer, and DistilBERT has no token types
    assert_close(Graph(name)(inputs)["logits"], expected)


def answers(repo, name):
    """transformers 5 has no pipeline for this task, so the model itself is the reference."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(repo)
    inputs = tokenizer(QUESTION, PASSAGES[0], return_tensors="pt", return_token_type_ids=False)
    with torch.no_grad():
        expected = transformers.AutoModelForQuestionAnswering.from_pretrained(repo)(**inputs)
    actual = Graph(name)(inputs)
    assert_close(actual["start_logits"], expected.start_logits)
    assert_close(actual["end_logits"], expected.end_logits)
    span = inputs["input_ids"][0, actual["start_logits"].argmax() : actual["end_logits"].argmax() + 1]
    assert tokenizer.decode(span).replace(" ", "") == "3,520,031"


def picture(repo, name):
    pipeline = transformers.pipeline("image-classification", repo, device="cpu")
    expected = pipeline(photograph(), top_k=5, function_to_apply="none")
    pixels = pipeline.image_processor(photograph(), return_tensors="np")
    (logits,) = Graph(name)(dict(pixels))["logits"]
    best = np.argsort(-logits)[:5]
    assert [pipeline.model.config.id2label[index] for index in best] == [each["label"] for each in expected]
    assert_close(logits[best], [each["score"] for each in expected])


def timm_picture(repo, name):
    """The graph's input is made by the spec's own `preprocess`."""
    import timm

    from enginebuild import spec
    from enginebuild.accuracy.data.pictures import ImageTransform

    model = timm.create_model(f"hf-hub:{repo}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.no_grad():
        expected = model(transform(photograph())[None])
    pixels = ImageTransform(spec.load(spec.find()).models[name].preprocess["image"], [])(photograph())
    actual = Graph(name)({"images": pixels[None].astype(np.float32)})["logits"]
    assert_close(actual, expected)
    assert actual.argmax() == expected.argmax()


def speech(repo, name):
    import soundfile

    sound, rate = soundfile.read(SPEECH, dtype="float32")
    pipeline = transformers.pipeline("automatic-speech-recognition", repo, device="cpu")
    inputs = pipeline.feature_extractor(sound, sampling_rate=rate, return_tensors="np")
    text = pipeline.tokenizer.decode(Graph(name)(dict(inputs))["logits"][0].argmax(-1))
    print(text)
    assert text == pipeline(sound)["text"]
    assert "WALK" in text


def onnx_file(repo, name):
    """Its own library is transformers.js. The file is a copy of a PyTorch model, so that is the reference."""
    original = "sentence-transformers/all-MiniLM-L6-v2"
    expected = transformers.pipeline("feature-extraction", original, device="cpu")(PASSAGES[0])
    assert_close(Graph(name)(tokenised(repo, PASSAGES[:1]))["last_hidden_state"], expected)


def generated(repo, name):
    """One batch through the graphs, against `generate` on each text alone."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(repo)
    if transformers.AutoConfig.from_pretrained(repo).is_encoder_decoder:
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(repo)
        texts = [f"translate English to German: {text}" for text in PASSAGES[1:]]
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(repo)
        texts = ["The best way to learn a new language is", "Once upon a time"]
    expected = []
    for text in texts:
        inputs = tokenizer(text, return_tensors="pt")
        start = 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
        expected.append(model.generate(**inputs, max_new_tokens=20, do_sample=False)[0, start:].tolist())
    actual = greedy().generate(repo, texts, 20, Graph)
    print(tokenizer.batch_decode(actual))
    assert actual == expected


def transcribed(repo, name):
    import soundfile

    sound, rate = soundfile.read(SPEECH)
    processor = transformers.AutoProcessor.from_pretrained(repo)
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(repo)
    inputs = processor(sound, sampling_rate=rate, return_tensors="pt")
    expected = model.generate(**inputs, language="en", task="transcribe", max_new_tokens=30)[0].tolist()
    (actual,) = greedy().generate(repo, [SPEECH], 30, Graph)
    print(processor.decode(actual))
    special = processor.tokenizer.all_special_ids
    assert [token for token in actual if token not in special] == [token for token in expected if token not in special]
    assert "walk" in processor.decode(actual)
