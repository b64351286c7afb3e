"""Front ends: the `ingot` command and the Gradio app."""
