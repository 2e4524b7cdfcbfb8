"use strict";
const PAGE = 25;
const all = (selector, within = document) => [...within.querySelectorAll(selector)];

// A list's filters live in the address, so that a filtered view can be linked to.
function filterable(list, number) {
  const form = list.querySelector("form"), rows = all(".case", list);
  const more = list.querySelector(".more"), status = list.querySelector("[role=status]");
  const controls = ["show", "tag", "q"].filter((name) => form.elements[name]);
  const key = (name) => (number ? name + number : name);
  const value = (name) => form.elements[name]?.value ?? "";
  const has = (row, data, word) => !word || ` ${row.dataset[data]} `.includes(` ${word} `);
  const text = (row) =>
    (row.text ??= all("summary b, dd, footer", row).map((part) => part.textContent).join("\n").toLowerCase());
  let most = PAGE;

  function draw() {
    const kind = value("show"), tag = form.elements.tag?.selectedIndex;
    const words = value("q").toLowerCase().split(/\s+/).filter(Boolean);
    let found = 0;
    for (const row of rows) {
      const fits = has(row, "kinds", kind) && has(row, "tags", tag) && words.every((word) => text(row).includes(word));
      const hidden = !fits || ++found > most;
      if (row.hidden !== hidden) row.hidden = hidden;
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
    rows.filter((row) => !row.hidden)[before].querySelector("summary").focus();
  });
  addEventListener("hashchange", read);
  read();
}

function move(by) {
  const stops = all(".case:not([hidden]) > summary, [data-stop]");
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
