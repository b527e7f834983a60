"""The Python interface. `scipion_mlf` exports its public names, and docs/api.md describes them.

Only `validation`, `staging` and `readers` import NumPy, and the other modules import those on
first use, so that `import scipion_mlf` stays fast.
"""
