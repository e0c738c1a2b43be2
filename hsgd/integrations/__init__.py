"""H-SGD in other libraries' trainers. Each module needs its extra, and is imported on its own."""
