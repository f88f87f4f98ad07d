// Filtering the galleries by task, class and cause. The address holds the filter, as in #task=0&class=0/3&cause=4.

const form = document.getElementById("filters");
const menus = Object.fromEntries([...form.querySelectorAll("select")].map((menu) => [menu.name, menu]));
// By menu, the name of each of its values.
const choices = new Map(
  Object.values(menus).map((menu) => [menu, new Map([...menu.options].map((option) => [option.value, option.text]))]),
);
const galleries = [...document.querySelectorAll(".gallery")].map((element) => ({
  element,
  totals: JSON.parse(element.dataset.totals),
}));

const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

// A filter's key is TASK/CLASS/CAUSE, where an empty part stands for all.
const keyOf = (filter) => `${filter.class || `${filter.task}/`}/${filter.cause}`;

function passes(element, key) {
  const wanted = key.split("/");
  const errors = element.dataset.errors?.split(" ") ?? [];
  return errors.some((error) => error.split("/").every((part, index) => !wanted[index] || wanted[index] === part));
}

// Return the filter of these values, without those that the menus lack, or a class of another task.
function filterOf(values) {
  const filter = {};
  for (const [name, menu] of Object.entries(menus)) {
    filter[name] = choices.get(menu).has(values.get(name)) ? values.get(name) : "";
  }
  if (!isOfTask(filter.class, filter.task)) filter.class = "";
  return filter;
}

function isOfTask(classValue, task) {
  return !classValue || !task || classValue.startsWith(`${task}/`);
}

function fillMenus(filter) {
  for (const [name, menu] of Object.entries(menus)) {
    // Another task's classes are left out rather than hidden, since Safari on iOS shows hidden options.
    const offered = [...choices.get(menu)].filter(([value]) => name !== "class" || isOfTask(value, filter.task));
    const options = offered.map(([value, text]) => {
      const key = keyOf(filterOf(new Map(Object.entries({ ...filter, [name]: value }))));
      return new Option(`${text} (${galleries[0].totals[key]?.[0] ?? 0})`, value);
    });
    menu.replaceChildren(...options);
    menu.value = filter[name];
  }
}

function describe({ element, totals }, key, shown) {
  const noun = element.dataset.noun;
  if (!totals[key]) return key === "//" ? `No ${noun}s.` : `No ${noun}s pass this filter.`;
  const [errors, images, worst] = totals[key];
  const total = `${counted(errors, noun)} in ${counted(images, "image")}.`;
  if (shown) return `${total} ${counted(shown, "picture")} shown.`;
  return `${total} The page had no room for a picture of ${images === 1 ? "it:" : "them. The worst is"} ${worst}`;
}

function applyFilter(filter) {
  const key = keyOf(filter);
  const marksErrors = Boolean(filter.class || filter.cause);
  fillMenus(filter);
  form.elements.clear.disabled = key === "//";
  for (const gallery of galleries) {
    const figures = [...gallery.element.querySelectorAll("figure")];
    for (const figure of figures) figure.hidden = !passes(figure, key);
    for (const rect of gallery.element.querySelectorAll("figure:not([hidden]) rect")) {
      const isChosen = passes(rect, key);
      rect.classList.toggle("chosen", marksErrors && isChosen);
      rect.classList.toggle("dimmed", marksErrors && !isChosen);
    }
    const shown = figures.filter((figure) => !figure.hidden).length;
    gallery.element.querySelector("output").value = describe(gallery, key, shown);
  }
  retagCards();
}

// Apply what the user chose, and show the start of the gallery that they were in.
function choose(values) {
  const filter = filterOf(values);
  const sections = [...document.querySelectorAll("#pictures section")];
  const section = sections.findLast((section) => section.getBoundingClientRect().top < innerHeight / 3);
  applyFilter(filter);
  section?.scrollIntoView();
  const parts = Object.entries(filter).filter(([, value]) => value);
  history.replaceState(null, "", `#${parts.map((part) => part.join("=")).join("&")}`);
}

function followAddress() {
  applyFilter(filterOf(new URLSearchParams(location.hash.slice(1))));
  if (location.hash.includes("=")) document.getElementById("pictures").scrollIntoView();
}

form.addEventListener("change", () => choose(new FormData(form)));
form.elements.clear.addEventListener("click", () => choose(new Map()));
addEventListener("hashchange", followAddress);
// A link to a heading must leave the filter in the address. A link to the present filter still leads to its pictures.
document.addEventListener("click", (event) => {
  const link = event.target.closest("a");
  if (link?.closest("nav")) {
    event.preventDefault();
    document.querySelector(link.hash).scrollIntoView();
  } else if (link?.hash === location.hash) {
    followAddress();
  }
});
followAddress();
