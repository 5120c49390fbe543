# Well-known models from the Hugging Face hub: `enginebuild make -C examples/zoo vit`.
version: 1
defaults: {precisions: [fp16]}

models:
  vit:
    huggingface: {repo: google/vit-base-patch16-224, class: AutoModelForImageClassification}
    inputs:
      pixel_values: {dtype: float32, shape: [batch, 3, 224, 224]}
    outputs: [logits]
    profiles: {default: {batch: [1, 8, 32]}}

  dinov2:
    huggingface: {repo: facebook/dinov2-small}
    inputs:
      pixel_values: {dtype: float32, shape: [batch, 3, 224, 224]}
    outputs: [last_hidden_state, pooler_output]
    profiles: {default: {batch: [1, 8, 32]}}

  whisper-encoder:
    huggingface: {repo: openai/whisper-tiny}
    call: {method: encoder}
    inputs:
      input_features: {dtype: float32, shape: [batch, 80, 3000]}
    outputs: [last_hidden_state]
    profiles: {default: {batch: [1, 2, 8]}}

  gpt2-step:
    huggingface: {repo: distilbert/distilgpt2, class: AutoModelForCausalLM}
    wrap: decoding.py:Step
    inputs:
      input_ids: {dtype: int64, shape: [batch, new], range: [0, 50256]}
      past.{0..5}.{key,value}: {dtype: float32, shape: [batch, 12, past, 64]}
    outputs: [logits, "present.{0..5}.{key,value}"]
    profiles: {default: {batch: [1, 1, 4], new: [1, 1, 128], past: [0, 128, 896]}}

  detr:
    huggingface: {repo: facebook/detr-resnet-50, class: AutoModelForObjectDetection}
    inputs:
      pixel_values: {dtype: float32, shape: [batch, 3, 480, 640]}
    outputs: [logits, pred_boxes]
    profiles: {default: {batch: [1, 1, 4]}}
