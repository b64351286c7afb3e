"""The Chat tab's components. `chat_tab.py` gives them their events."""

import gradio as gr

from runtime.format.builds import QUANTIZATIONS
from runtime.system import hardware
from ui.chat.models import ModelPool
from ui.web.page import actions, typed_dropdown
from ui.web.sampling_sliders import SamplingSliders


class ChatLayout:
    def __init__(self, models: ModelPool) -> None:
        self._models = models
        with gr.Row():
            with gr.Column(scale=3, min_width=320, elem_id="conversation"):
                self._lay_out_conversation()
            with gr.Column(scale=1, min_width=300, elem_id="side"):
                self._lay_out_pickers()
                self._lay_out_settings()
                self._lay_out_saved()

    def _lay_out_conversation(self) -> None:
        self._chat = gr.Chatbot(
            elem_id="chat",
            height="calc(100vh - 200px)",
            min_height=280,
            show_label=False,
            buttons=[],
            render_markdown=False,
            latex_delimiters=[],
            placeholder="The model runs on this machine, and your messages stay here.",
        )
        self._box = gr.Textbox(
            placeholder="Ask something",
            label="Message",
            show_label=False,
            submit_btn="Send",
            autofocus=True,
            max_lines=8,
            elem_id="box",
        )
        self._status = actions("status", within="conversation")
        self._snapshot = gr.Textbox(visible="hidden")

    def _lay_out_pickers(self) -> None:
        first = self._models.first
        devices = [each for backend in hardware.DRIVERS for each in hardware.devices(backend)]
        addresses = [("cpu" if e.backend == "cpu" else f"{e.address} {e.name}", e.address) for e in devices]
        with gr.Group():
            hint = "Or type a Hugging Face id or a folder"
            self.model = typed_dropdown(self._models.names(), value=first.model, label="Model", info=hint)
            with gr.Row():
                self.device = gr.Dropdown(addresses, value=first.device, label="Device", min_width=150, scale=3)
                self.quantization = gr.Dropdown(
                    QUANTIZATIONS,
                    value=first.quantization,
                    label="Quantization",
                    interactive=not self._models.build_folder(first.model),
                    min_width=110,
                    scale=2,
                )
        with gr.Row():
            self._load = gr.Button("Load", size="md", min_width=80)
            self._new = gr.Button("New chat", size="md", min_width=80)
        self._label = gr.HTML(elem_id="label", padding=False)

    def _lay_out_settings(self) -> None:
        # Gradio 6.34 makes a closed accordion's fields when it is first opened, and resets them a frame later, which
        # loses what was typed meanwhile. So this one starts open and unseen, and is folded once the page has loaded.
        with gr.Accordion("Settings", open=True, elem_classes=["unfolded"]) as self._settings_panel:
            self._system = gr.Textbox("", label="System prompt", placeholder="The model's own; or type none", lines=2)
            self._sampling = SamplingSliders()
            hint = "In tokens; 0 is the model's context"
            self._max_tokens = gr.Number(0, precision=0, label="Longest reply", info=hint)
            self._seed = gr.Number(-1, precision=0, label="Seed", info="-1 is a new one for each reply")
            self._tint = gr.Checkbox(label="Tint drafted tokens", info="Those that were accepted, and so saved a step")

    def _lay_out_saved(self) -> None:
        with gr.Accordion("Saved chats", open=True):
            with gr.Row(equal_height=True):
                self._name = gr.Textbox(label="Name", placeholder="Name this chat", max_lines=1, container=False)
                self._save = gr.Button("Save", size="md", scale=0, min_width=80)
            self._saved = typed_dropdown([], value=None, label="Saved chat")
            with gr.Row():
                self._open = gr.Button("Open", size="md", min_width=80)
                self._delete = gr.Button("Delete", size="md", min_width=80)
            self._saving = gr.HTML(elem_id="saving", padding=False)
