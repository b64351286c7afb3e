// Keeps the page in step with the server, which owns the chats, the settings and the jobs (see sync.py).
// A tab keeps only which chat it shows, and the actions that the server has not yet answered.
(() => {
  const LARGEST_FILE = 4_000_000; // Bytes. The server counts the characters.
  const $ = (selector) => document.querySelector(selector);
  const fields = (name) => document.querySelectorAll(`.ingot [name="${CSS.escape(name)}"]:not(button)`);
  const address = `/${location.pathname.split("/")[1]}/sync`;

  const tab = { chat: {}, actions: [], view: { tab: "chat" }, ...JSON.parse(sessionStorage.getItem("ingot")) };
  const values = {}; // Of each field, as it was last typed or drawn.
  let hashes = {}, parts = {}, flags = {};
  let inFlight = tab.actions.length; // The actions that may have reached the server, and so must not change.
  let isOffline = false, followsEnd = true, wake = () => {};

  function remember() {
    try {
      sessionStorage.setItem("ingot", JSON.stringify(tab));
    } catch {
      sessionStorage.setItem("ingot", JSON.stringify({ ...tab, actions: [] })); // A large file is on its way.
    }
  }

  function act(kind, details = {}) {
    const last = tab.actions.length > inFlight && tab.actions.at(-1);
    if (kind === "set" && last?.kind === "set" && last.name === details.name) last.value = details.value;
    else tab.actions.push({ id: crypto.randomUUID(), kind, ...details });
    if (kind !== "set") tell("");
    remember();
    wake();
  }

  function isPending(...kinds) {
    return tab.actions.some((each) => kinds.includes(each.kind));
  }

  function set(name, value) {
    act("set", { name, value: value.toWellFormed(), was: (values[name] ?? "").toWellFormed() });
    values[name] = value;
  }

  function look(change) {
    Object.assign(tab.view, change);
    remember();
    wake();
  }

  function tell(text, kind = "note") {
    Object.assign($("#notice"), { textContent: text, className: kind, role: kind === "error" ? "alert" : "status" });
  }

  // Talking to the server

  async function sync() {
    inFlight = tab.actions.length;
    const body = JSON.stringify({ ...tab, known: hashes });
    const response = await fetch(address, { method: "POST", headers: { "Content-Type": "application/json" }, body });
    if (response.status === 403) throw new Error("Another server has the port.");
    tab.actions.splice(0, inFlight);
    inFlight = 0;
    if (!response.ok) return tell("Ingot has hit a fault of its own. Its terminal shows the details.", "error");
    const frame = await response.json();
    const [chatBefore, runBefore, flagsBefore] = [tab.chat.id, tab.run, flags];
    [tab.chat, tab.run, hashes] = [frame.chat, frame.run, frame.hashes];
    parts = Object.fromEntries(Object.keys(hashes).map((key) => [key, frame.changed[key] ?? parts[key]]));
    flags = JSON.parse(parts.flags);
    if (frame.error || frame.notice) tell(frame.error || frame.notice, frame.error ? "error" : "note");
    if (chatBefore !== tab.chat.id) {
      followsEnd = true;
      $("#chat").replaceChildren();
    }
    if (runBefore && runBefore !== tab.run) afterRestart(flagsBefore);
    remember();
  }

  function afterRestart({ unsaved, building, picked }) {
    if (picked || !flags.loaded) { // Else Ingot was started with a model, which is the later choice.
      for (const name of ["model", "device", "quantization"]) if (values[name]) set(name, values[name]);
    }
    if (values.draft && !parts["=draft"]) set("draft", values.draft); // It was never on the disk.
    if (unsaved) tell("The temporary chat ended when Ingot did.", "warning");
    if (building) tell("A build stopped when Ingot did. Start it again, and it uses its finished parts.", "warning");
  }

  async function run() {
    while (!$("#chat") || !$("#notice")) await new Promise((done) => setTimeout(done, 20)); // Gradio draws them.
    $("#chat-list").open = innerWidth >= 1000;
    $("#search").value = tab.view.search ?? "";
    showTab(tab.view.tab);
    if (matchMedia("(hover: hover)").matches) fields("draft")[0].focus();
    for (;;) {
      let isWanted = false;
      wake = () => (isWanted = true);
      isOffline = await sync().then(() => false, () => true);
      draw();
      // Drawing takes cores from the model, so it is not done for every token.
      const isLive = flags.busy || flags.comparing;
      const pause = document.hidden ? 5000 : isOffline ? 1000 : isLive ? 100 : flags.building ? 400 : 1000;
      await new Promise((done) => {
        wake = done;
        setTimeout(done, isWanted && !isOffline ? 30 : pause);
      });
    }
  }

  // Drawing

  function draw() {
    $("#offline").textContent = isOffline
      ? "Ingot is not running. Start it again, and this page goes on with all that you have typed."
      : "";
    const wasEditing = document.body.classList.contains("is-editing");
    if (isPending("send")) flags = { ...flags, editing: false }; // What is typed next is for the next message.
    for (const [name, isOn] of Object.entries({ ...flags, offline: isOffline })) {
      document.body.classList.toggle(`is-${name}`, isOn);
    }
    if (Boolean(flags.editing) !== wasEditing) fields(flags.editing ? "edited" : "draft")[0].focus();
    const waiting = new Set(tab.actions.map((each) => (each.kind === "send" ? "draft" : each.name)));
    const isLeaving = isPending("new", "open");
    for (const [key, part] of Object.entries(parts)) if (key[0] === "#" && $(key)) fill($(key), part);
    for (const [key, part] of Object.entries(parts)) {
      const name = key.slice(1);
      if (key[0] === "?") fields(name).forEach((each) => (each.placeholder = part));
      if (key[0] === "=" && !waiting.has(name) && !isLeaving && !isOffline) show(name, part);
    }
    fields("quantization")[0].disabled = flags.fixed;
    drawMessages();
  }

  function show(name, value) {
    values[name] = value;
    for (const field of fields(name)) {
      const shown = field.type === "range" ? value || parts[`?${name}`] : value.replace(/\r\n?/g, "\n");
      if (field.type === "checkbox") field.checked = Boolean(value);
      else if (field.value !== shown) field.value = shown;
      if (field.type === "textarea") fit(field);
    }
  }

  function fit(area) {
    if (area.fitted === area.value || !area.offsetParent) return;
    area.style.height = "0";
    area.style.height = `${area.scrollHeight + 2}px`;
    area.fitted = area.value;
  }

  function drawMessages() {
    const list = $("#chat"), keys = Object.keys(parts).filter((key) => key.startsWith("message"));
    const fromEnd = list.scrollHeight - list.scrollTop, count = list.children.length, first = list.children[1];
    const drawn = new Map([...list.children].map((each) => [each.key, each]));
    for (const [key, each] of drawn) if (!(key in parts)) each.remove();
    keys.forEach((key, index) => {
      const element = drawn.get(key) ?? Object.assign(document.createElement("div"), { key });
      if (list.children[index] !== element) list.insertBefore(element, list.children[index] ?? null);
      fill(element, parts[key]);
    });
    const top = $("#conversation").getBoundingClientRect().top + scrollY;
    if (list.offsetParent && innerWidth >= 1000) document.body.style.setProperty("--top", `${top}px`);
    if (followsEnd) list.scrollTop = list.scrollHeight;
    else if (keys.length > count && list.children[1] !== first) list.scrollTop = list.scrollHeight - fromEnd;
  }

  function fill(element, html) {
    if (element.html === html) return;
    const template = Object.assign(document.createElement("template"), { innerHTML: html });
    morph(element, template.content);
    element.html = html;
  }

  // Changes only what differs, so that a redraw keeps the focus, a selection, a slow click and an unfolded thought.
  function morph(parent, model) {
    const [had, wanted] = [[...parent.childNodes], [...model.childNodes]];
    had.slice(wanted.length).forEach((each) => each.remove());
    wanted.forEach((fresh, index) => {
      const node = had[index];
      if (!node) parent.append(fresh);
      else if (node.nodeName !== fresh.nodeName) node.replaceWith(fresh);
      else if (node.nodeType === Node.TEXT_NODE) {
        if (fresh.data.startsWith(node.data)) node.appendData(fresh.data.slice(node.length));
        else node.data = fresh.data;
      } else if (!node.isEqualNode(fresh)) {
        for (const name of node.getAttributeNames()) {
          if (name !== "open" && !fresh.hasAttribute(name)) node.removeAttribute(name);
        }
        for (const { name, value } of fresh.attributes) node.setAttribute(name, value);
        morph(node, fresh);
      }
    });
  }

  function showTab(name) {
    $(`#tabs [role="tab"][data-tab-id="${name}"]`)?.click();
  }

  // The controls

  function leave(kind, details) {
    if (flags.unsaved && !confirm("This chat is temporary. Discard it?")) return;
    act(kind, details);
    show("draft", "");
    look({ more_turns: 0 });
    if (innerWidth < 1000) $("#chat-list").open = false;
    flags = { ...flags, editing: false, unsaved: false };
    draw();
    if (kind === "new") fields("draft")[0].focus();
  }

  const buttons = {
    async copy({ value }, button) {
      await navigator.clipboard.writeText(value);
      button.textContent = "Copied";
      setTimeout(() => (button.textContent = "Copy"), 1500);
    },
    send() {
      if (isOffline) return;
      if ((flags.busy || isPending("send")) && !isPending("new", "open")) {
        return tell("The model is still answering. Your message stays in the box: send it after that, or press Stop.");
      }
      act("send");
      if (!flags.editing) show("draft", "");
      draw();
      followsEnd = true;
      $("#conversation").scrollIntoView({ block: "nearest" });
    },
    edit(details) {
      const isChanged = flags.rewritten || tab.actions.some((each) => each.name === "edited");
      if (!isChanged || confirm("Discard your changes to the message that you are editing?")) act("edit", details);
    },
    retry() {
      act("retry");
      followsEnd = true;
    },
    pick(details) {
      act("pick", details);
      showTab("chat");
    },
    rename({ name }) {
      const value = prompt("A new name for this chat", name);
      if (value?.trim()) act("rename", { name, value: value.toWellFormed() });
    },
    new: () => leave("new"),
    open: (details) => leave("open", details),
    attach: () => $("#file").click(),
    "more-turns"() {
      followsEnd = false;
      look({ more_turns: (tab.view.more_turns ?? 0) + 1 });
    },
    "more-chats": () => look({ more_chats: (tab.view.more_chats ?? 0) + 1 }),
  };

  function press(kind, details = {}, button = null) {
    if (kind === "load" || kind === "send") pickTyped($("#typed"));
    buttons[kind] ? buttons[kind](details, button) : act(kind, details);
  }

  function attach(files) {
    for (const file of files) {
      if (file.size > LARGEST_FILE) {
        tell(`${file.name} is larger than ${LARGEST_FILE / 1e6} MB. Attach a part of it.`, "error");
        continue;
      }
      const reader = new FileReader();
      reader.onload = () => act("attach", { name: file.name.toWellFormed(), value: reader.result.split(",")[1] ?? "" });
      reader.onerror = () => tell(`${file.name} cannot be read. Attach a text file.`, "error");
      reader.readAsDataURL(file);
    }
  }

  function pickTyped(field) {
    if (field.value.trim()) set("model", field.value);
    field.value = "";
  }

  document.addEventListener("click", ({ target }) => {
    const name = target.closest("#tabs [data-tab-id]")?.dataset.tabId;
    if (name) look({ tab: name });
    const button = target.closest(".ingot button[data-action]");
    if (button && (!button.dataset.confirm || confirm(button.dataset.confirm))) {
      press(button.dataset.action, { name: button.name, value: button.value }, button);
    }
  }, true);
  document.addEventListener("input", ({ target }) => {
    if (target.id === "search") look({ search: target.value.toWellFormed(), more_chats: 0 });
    if (!target.matches(".ingot [name]")) return;
    const value = target.type === "checkbox" ? (target.checked ? "on" : "") : target.value;
    set(target.name, value);
    show(target.name, value);
  });
  document.addEventListener("change", ({ target }) => {
    if (target.id !== "file") return;
    attach([...target.files]);
    target.value = "";
  });
  document.addEventListener("keydown", (event) => {
    if (event.key === "Escape" && event.target.name === "edited" && !event.isComposing) press("edit");
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    if (event.target.id === "typed") pickTyped(event.target);
    if (event.target.dataset.submit) {
      event.preventDefault();
      press(event.target.dataset.submit);
    }
  });
  document.addEventListener("scroll", ({ target }) => {
    if (target.id === "chat") followsEnd = target.scrollHeight - target.scrollTop - target.clientHeight < 40;
  }, true);
  for (const type of ["dragover", "drop"]) {
    document.addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      if (type === "drop") attach(event.dataTransfer.files);
    });
  }
  document.addEventListener("visibilitychange", () => wake());
  run();
})();
