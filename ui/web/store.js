(key, text) => {
  // Keeps the text for a reload. While the browser has no room for it, the browser asks before it leaves the page.
  const unkept = (window.ingotUnkept ??= new Set());
  try {
    sessionStorage.setItem(key, text);
    unkept.delete(key);
  } catch {
    sessionStorage.removeItem(key);
    unkept.add(key);
  }
  window.onbeforeunload = unkept.size ? (event) => event.preventDefault() : null;
}
