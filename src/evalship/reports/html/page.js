"use strict";
const PAGE = 25;
const SHOWN = ".list > :not([hidden]) > .case > summary";
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const ENTITIES = { amp: "&", lt: "<", gt: ">", nbsp: " ", "#34": '"', "#39": "'" };

// What a page writes around a case: headings, labels, checks that passed, the model and timings.
const NOT_SEARCHED = /<(dt|th|small)(?: hidden[^>]*)?>.*?<\/\1>|<(\w+) data-label[^>]*>.*?<\/\2>|<\/?mark>/gs;
const fold = (text) => text.normalize("NFKC").toLowerCase().replaceAll("’", "'");
const number = (total) => total.toLocaleString("en");

// One case. Most arrive as the text of a <noscript>, and become elements when first shown.
class Row {
  constructor(box) {
    this.box = box;
    const { kinds, tags, causes } = box.dataset;
    this.keys = { show: kinds.split(" "), tag: tags.split(" "), cause: causes.split(" ") };
    this.built = box.localName === "div";
  }

  get text() {
    return (this.folded ??= fold(
      (this.built ? this.box.innerHTML : this.box.textContent)
        .replace(NOT_SEARCHED, "")
        .replace(/<[^>]*>/g, "\n")
        .replace(/&([#\w]+);/g, (_, name) => ENTITIES[name]),
    ));
  }

  show(shown, open) {
    if (shown && !this.built) {
      const box = document.createElement("div");
      box.innerHTML = this.box.textContent;
      this.box.replaceWith(box);
      Object.assign(this, { box, built: true });
    }
    if (this.built) this.box.hidden = !shown;
    if (shown && open !== this.open) this.box.firstElementChild.open = this.open = open;
  }
}

// A list's filters live in the address, so that a filtered view can be linked to.
function filterable(list) {
  const form = list.querySelector("form"), rows = all(".list > *", list).map((box) => new Row(box));
  const more = list.querySelector(".more"), status = list.querySelector("[role=status]");
  const opener = list.querySelector(".open-all"), suite = list.dataset.suite;
  const facets = ["show", "tag", "cause"].filter((name) => form.elements[name]);
  const controls = [...facets, "q"];
  const value = (name) => form.elements[name].value;
  // A row knows its tags and causes by their places in the menus.
  const chosen = (name) => (name === "show" ? value(name) : String(form.elements[name].selectedIndex || ""));
  let most = PAGE, open;

  function draw() {
    const words = fold(value("q")).split(/\s+/).filter(Boolean);
    const filters = facets.map((name) => ({ name, key: chosen(name), counts: new Map() }));
    let found = 0;
    for (const row of rows) {
      const hasWords = words.every((word) => row.text.includes(word));
      const missed = filters.filter(({ name, key }) => key && !row.keys[name].includes(key));
      row.show(hasWords && !missed.length && ++found <= most, open);
      // Each choice counts the cases that it would show, given the other filters.
      for (const { name, counts } of !hasWords || missed[1] ? [] : missed[0] ? missed : filters)
        for (const key of new Set(["", ...row.keys[name]])) counts.set(key, (counts.get(key) ?? 0) + 1);
    }
    for (const { name, counts } of filters) {
      const count = (key) => number(counts.get(String(key)) ?? 0);
      if (name === "show") for (const chip of form.elements.show) chip.nextElementSibling.textContent = count(chip.value);
      else for (const [at, option] of [...form.elements[name].options].entries())
        if (at) option.textContent = option.textContent.replace(/[\d,]+\)$/, `${count(at)})`);
    }
    more.hidden = found <= most;
    const count = `${number(found)} ${found === 1 ? "case" : "cases"}`;
    status.textContent = !found ? "No case matches." : found > most ? `The first ${most} of ${count}` : count;
  }

  function read() {
    const address = new URLSearchParams(location.hash.slice(1)), named = address.get("suite");
    const given = !suite || !named || named === suite ? controls.filter((name) => address.has(name)) : [];
    form.reset();
    for (const name of given) form.elements[name].value = address.get(name);
    for (const menu of all("select", form)) if (menu.selectedIndex < 0) menu.selectedIndex = 0;
    most = PAGE;
    draw();
    return given.length && (!suite || named) ? list : null;
  }

  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("input", () => {
    most = PAGE;
    draw();
    const address = new URLSearchParams(suite ? { suite } : {});
    for (const name of controls.filter(value)) address.set(name, value(name));
    history.replaceState(null, "", `#${address}`);
  });
  more.addEventListener("click", () => {
    const before = most;
    most += 4 * PAGE;
    draw();
    all(SHOWN, list)[before].focus();
  });
  opener.addEventListener("click", () => {
    open = !open;
    opener.textContent = open ? "Close all" : "Open all";
    draw();
  });
  return read;
}

// Every list is drawn before the page scrolls, since each moves those below it.
function followAddress(event) {
  if (event && /^#[^=]+$/.test(location.hash)) return; // It names a place, and no filter.
  const filtered = readers.map((read) => read()).find(Boolean);
  const suite = new URLSearchParams(location.hash.slice(1)).get("suite");
  (filtered ?? all("header[data-suite]").find((header) => header.dataset.suite === suite))?.scrollIntoView();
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
  const targets = all("[data-key]").filter((element) => element.dataset.key === event.key);
  // With several suites, the key is for the first that has not scrolled out of sight.
  const target = targets.find((one) => one.closest(".cases")?.getBoundingClientRect().bottom > 0) ?? targets[0];
  // A key that is held down must not grade outputs that nobody has read.
  if (!target || event.repeat) return;
  event.preventDefault();
  target.matches("input") ? target.select() : target.click();
  target.focus();
});

const readers = all(".cases").map(filterable);
followAddress();
addEventListener("hashchange", followAddress);
// A link to the present address changes nothing, but should still lead to its cases.
for (const link of all("a[href^='#']")) link.addEventListener("click", (event) => link.hash === location.hash && followAddress(event));

// A form that labels outputs. For a moment after a label it ignores its buttons, so that a double
// click or key press cannot label the next output unread.
function labelling(form) {
  const answer = form.elements.expect, correct = form.querySelector("[data-corrects]");
  form.classList.toggle("paused", form.dataset.pause > 0);
  setTimeout(() => form.classList.remove("paused"), form.dataset.pause * 1000);
  form.addEventListener("submit", (event) => {
    if (form.matches(".paused")) return event.preventDefault();
    if (event.submitter !== correct || answer.value.trim()) return;
    event.preventDefault();
    answer.value = answer.dataset.draft ?? "";
    setTimeout(() => answer.focus());
  });
  answer?.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || !answer.value) return;
    event.preventDefault();
    correct.click();
  });
}

all("form[data-pause]").forEach(labelling);
// Arrow keys change a menu at each step, so only a choice made by pointer is sent at once.
for (const menu of all("form[data-live] select")) {
  menu.addEventListener("pointerdown", () => (menu.onchange = () => menu.form.requestSubmit()));
  menu.addEventListener("blur", () => (menu.onchange = null));
}
