"use strict";
const PAGE = 25;
const SHOWN = ".list > :not([hidden]) > .case > summary";
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const ENTITIES = { amp: "&", lt: "<", gt: ">", nbsp: " ", "#34": '"', "#39": "'" };

// One case. Most arrive as the text of a <noscript>, and become elements when first shown.
class Row {
  constructor(box) {
    this.box = box;
    this.kinds = box.dataset.kinds.split(" ");
    this.tags = box.dataset.tags.split(" ");
    this.built = box.localName === "div";
  }

  get text() {
    return (this.lowered ??= (this.built ? this.box.innerHTML : this.box.textContent)
      .replace(/<dt.*?<\/dt>|<\/?mark>/g, "")
      .replace(/<[^>]*>/g, "\n")
      .replace(/&([#\w]+);/g, (_, name) => ENTITIES[name])
      .toLowerCase());
  }

  show(shown) {
    if (shown && !this.built) {
      const box = document.createElement("div");
      box.innerHTML = this.box.textContent;
      this.box.replaceWith(box);
      Object.assign(this, { box, built: true });
    }
    if (this.built) this.box.hidden = !shown;
  }
}

// A list's filters live in the address, so that a filtered view can be linked to.
function filterable(list, number) {
  const form = list.querySelector("form"), rows = all(".list > *", list).map((box) => new Row(box));
  const more = list.querySelector(".more"), status = list.querySelector("[role=status]");
  const controls = ["show", "tag", "q"].filter((name) => form.elements[name]);
  const key = (name) => (number ? name + number : name);
  const value = (name) => form.elements[name].value;
  let most = PAGE;

  function draw() {
    const kind = value("show"), tag = form.elements.tag?.selectedIndex;
    const words = value("q").toLowerCase().split(/\s+/).filter(Boolean);
    let found = 0;
    for (const row of rows) {
      const fits =
        (!kind || row.kinds.includes(kind)) &&
        (!tag || row.tags.includes(String(tag))) &&
        words.every((word) => row.text.includes(word));
      row.show(fits && ++found <= most);
    }
    more.hidden = found <= most;
    const count = `${found.toLocaleString("en")} ${found === 1 ? "case" : "cases"}`;
    status.textContent = !found ? "No case matches." : found > most ? `The first ${most} of ${count}` : count;
  }

  function read() {
    const address = new URLSearchParams(location.hash.slice(1));
    form.reset();
    for (const name of controls) if (address.has(key(name))) form.elements[name].value = address.get(key(name));
    draw();
  }

  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("input", () => {
    most = PAGE;
    draw();
    const address = new URLSearchParams(location.hash.includes("=") ? location.hash.slice(1) : "");
    for (const name of controls) value(name) ? address.set(key(name), value(name)) : address.delete(key(name));
    history.replaceState(null, "", `#${address}`);
  });
  more.addEventListener("click", () => {
    const before = most;
    most += 4 * PAGE;
    draw();
    all(SHOWN, list)[before].focus();
  });
  addEventListener("hashchange", read);
  read();
}

function move(by) {
  const stops = all(`${SHOWN}, [data-stop]`);
  const at = stops.indexOf(document.activeElement);
  stops[Math.max(0, Math.min(stops.length - 1, at + by))]?.focus();
}

addEventListener("keydown", (event) => {
  const typing = event.target.matches("input:not([type=radio]), textarea, select");
  if (typing && event.key === "Escape") event.target.blur();
  if (typing || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === "j" || event.key === "k") return move(event.key === "j" ? 1 : -1);
  const target = all("[data-key]").find((element) => element.dataset.key === event.key);
  // A key that is held down must not grade outputs that nobody has read.
  if (!target || event.repeat) return;
  event.preventDefault();
  target.matches("input") ? target.select() : target.click();
  target.focus();
});

all(".cases").forEach(filterable);
// Arrow keys change a menu at each step, so only a choice made by pointer is sent at once.
for (const menu of all("form[data-live] select")) {
  menu.addEventListener("pointerdown", () => (menu.onchange = () => menu.form.requestSubmit()));
  menu.addEventListener("blur", () => (menu.onchange = null));
}
