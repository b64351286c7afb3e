"""The browser app, on Gradio."""
