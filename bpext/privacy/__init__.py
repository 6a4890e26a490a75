"""Private training: the loader's draws, the check of ownership, and the noisy update.

`integrations/opacus.py` puts these together. docs_src/private-training.md states the guarantee.
"""
