"""Stage fingerprints, which make DVC rerun a stage when its code or its libraries could change its result.

`sources` parses modules and resolves names. `normalisation` turns a definition into tokens, without what cannot change
a result, and `effects` finds what a module does on import. `reachability` follows those tokens from a stage's entry
points as far as its `boundaries`, and `hashing` hashes what was reached.
`libraries` adds the versions of libraries, and `stages` gives the text of the files that dvc.yaml depends on.
"""
