"""Element arithmetic that all back ends share. This package knows nothing of layouts or loops."""
