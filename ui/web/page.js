// Handles the buttons of markup.py. Gradio supplies `trigger`, and page.py `within`.
document.addEventListener("click", async ({ target }) => {
  const button = target.closest(`${within} button.action`);
  if (!button) return;
  const { name: action, value, dataset: { confirm: question } } = button;
  if (action === "copy") {
    await navigator.clipboard.writeText(value);
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  } else if (!question || confirm(question)) {
    trigger("click", { action, value });
    if (action === "edit") document.querySelector("#box textarea").focus();
  }
});
