"""Caches that several machines share.

    remote.py       Remote: our layout of blobs and records, on any backend
    backend.py      Backend: what a place that holds files must do
    schemes.py      which module serves which URL scheme
    folder.py, s3.py, http.py, oci.py, generic.py       one backend each
    transport.py    time limits, retries, and messages without passwords

To add a kind of remote, write a module whose `connect(url)` returns a Backend, and add it to the table in schemes.py.
Then run tests/store/backend_suite.py on it, which checks a backend against the protocol.
"""
