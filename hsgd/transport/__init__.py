"""How means travel: between real ranks, or inside one process."""
