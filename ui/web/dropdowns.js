() => {
  // On Enter, Gradio takes the first choice that contains the typed text: checkpoint-1000 for checkpoint-100.
  // Leaving the field takes the text as it is, so Enter does that, unless the arrow keys have picked a choice.
  let isPicking = false;
  document.addEventListener("focusin", () => (isPicking = false), true);
  document.addEventListener("input", () => (isPicking = false), true);
  document.addEventListener("keydown", (event) => {
    if (!event.target.closest(".typed")) return;
    if (event.key === "ArrowUp" || event.key === "ArrowDown") isPicking = true;
    if (event.key === "Enter" && !isPicking) {
      event.stopPropagation();
      if (!event.isComposing) event.target.blur();
    }
  }, true);
}
