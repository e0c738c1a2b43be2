"""How far workers' gradients or weights lie apart, level by level."""
