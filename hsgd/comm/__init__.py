"""How rounds move values between workers: one interface (``base.py``) and its back ends."""
