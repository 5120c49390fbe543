"""Container images, and the registries that hold them. No Docker daemon is used.

    reference.py     Reference: the name of an image
    credentials.py   what Docker's config.json has for a registry
    connection.py    HTTP requests to a registry, with its login
    registry.py      Repository: the blobs and manifests under one name
    layers.py        write files as a layer, and read one back
    image.py         Image: a manifest with its config; read one, or add layers to one
    uploading.py     put images in a repository, and the tag last

remotes/oci.py serves the files of such an image as a remote.
"""
