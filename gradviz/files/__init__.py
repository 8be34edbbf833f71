"""Reports and crash journals on disk. Only `saving` and `loading` reach up to the renderers and the report."""
