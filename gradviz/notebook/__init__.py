"""The widget and the magics."""
