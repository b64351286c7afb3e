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

// A reply is drawn afresh as it grows, which would fold a thought that has been opened, and lose a slow click.
const unfolded = new Set();
const unfold = () => {
  for (const each of document.querySelectorAll(`${within} details.thought`)) {
    each.open = unfolded.has(each.getAttribute("name"));
  }
};
const toggle = (event) => {
  const name = event.target.closest(`${within} details.thought > summary`)?.parentElement.getAttribute("name");
  if (!name) return;
  if (event.type === "click") event.preventDefault();
  if (event.type === "click" ? event.detail : event.button) return; // A key's click has no `detail`.
  if (!unfolded.delete(name)) unfolded.add(name);
  unfold();
};
for (const type of ["pointerdown", "click"]) document.addEventListener(type, toggle);
new MutationObserver(() => unfolded.size && unfold()).observe(document.body, { childList: true, subtree: true });
