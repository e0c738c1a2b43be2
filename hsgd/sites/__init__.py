"""The store's back end for tensors, over the protocol in ``comm/store``. It knows no engine.

All but ``settings`` need the sites extra.
"""
