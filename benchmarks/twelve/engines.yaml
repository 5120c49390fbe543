version: 1
defaults: {precisions: [fp16]}
targets:
  sm89: {builder: tensorrt-rtx, gpu: sm89}
models:
  bert: &text
    huggingface: models/bert
    inputs:
      input_ids: {dtype: int64, shape: [batch, tokens], range: [5, 7999]}
      attention_mask: {dtype: int64, shape: [batch, tokens], range: [1, 1]}
    outputs: [last_hidden_state]
    profiles: {default: {batch: [1, 4, 8], tokens: [1, 64, 128]}}
  roberta: {<<: *text, huggingface: models/roberta}
  electra: {<<: *text, huggingface: models/electra}
  albert: {<<: *text, huggingface: models/albert}
  ernie: {<<: *text, huggingface: models/ernie}
  distilbert: {<<: *text, huggingface: models/distilbert}
  llama: {<<: *text, huggingface: models/llama}
  qwen2: {<<: *text, huggingface: models/qwen2}
  vit: &pictures
    huggingface: models/vit
    inputs:
      pixel_values: {shape: [batch, 3, 224, 224]}
    outputs: [last_hidden_state]
    profiles: {default: {batch: [1, 4, 8]}}
  dinov2: {<<: *pictures, huggingface: models/dinov2}
  resnet: {<<: *pictures, huggingface: models/resnet}
  convnext: {<<: *pictures, huggingface: models/convnext}
