"""What `init` learns about a model that is given by its name or its folder. This runs in a worker.

    finding.py          which library a repository is for, from the names of its files
    heads.py            the class that loads a model of transformers
    inputs.py           a guess at a model's inputs
    processors.py       such a guess from the repository's own processor
    configs.py          and from config.json, where there is no processor
    trial.py            runs the model on a guess, and keeps what works
    decoders.py         the parts of a model that generates text
    *_models.py         one for each library, which puts those together

No module has a table of architectures. What is written in a spec has been run, on the model as `make` loads it.
"""
