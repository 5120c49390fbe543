- id: enginebuild-validate
  name: enginebuild validate
  description: Check engines.yaml, building nothing.
  entry: enginebuild validate
  language: python
  files: (^|/)engines\.ya?ml$
