// The viewer that fills the screen with one card. Both panels zoom and move together.

const MAX_ZOOM = 24;
const ZOOM_STEP = 2;
const FEW_BOXES_IN_VIEWER = 30;
const viewer = document.getElementById("viewer");
const viewerPanels = viewer.querySelector(".panels");
const pointers = new Map();
// `x` and `y` are the point of the picture that is in the middle of a panel, as fractions of the picture.
const view = { figure: null, zoom: 1, x: 0.5, y: 0.5, width: 1, height: 1 };

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const shownFigures = () => [...view.figure.parentElement.querySelectorAll("figure:not([hidden])")];

function show(figure) {
  Object.assign(view, { figure, zoom: 1 });
  const copy = figure.cloneNode(true);
  copy.querySelector("image").removeAttribute("id");
  viewerPanels.replaceChildren(...copy.querySelectorAll(".panel"));
  viewer.querySelector(".caption").replaceChildren(...copy.querySelector("figcaption").children);
  viewer.querySelector("output").value = `${shownFigures().indexOf(figure) + 1} / ${shownFigures().length}`;
  if (!viewer.open) viewer.showModal();
  draw();
}

function step(by) {
  const figures = shownFigures();
  show(figures.at((figures.indexOf(view.figure) + by) % figures.length));
}

function draw() {
  const picture = viewerPanels.querySelector("svg").viewBox.baseVal;
  const fit = (width, height) => Math.min(width / picture.width, height / picture.height);
  const { width, height } = viewerPanels.getBoundingClientRect();
  viewerPanels.classList.toggle("stacked", fit(width, height / 2) > fit(width / 2, height));

  const stage = viewerPanels.querySelector(".stage").getBoundingClientRect();
  view.width = picture.width * fit(stage.width, stage.height) * view.zoom;
  view.height = picture.height * fit(stage.width, stage.height) * view.zoom;
  const marginX = Math.min(stage.width / view.width, 1) / 2;
  const marginY = Math.min(stage.height / view.height, 1) / 2;
  view.x = clamp(view.x, marginX, 1 - marginX);
  view.y = clamp(view.y, marginY, 1 - marginY);
  const left = stage.width / 2 - view.x * view.width;
  const top = stage.height / 2 - view.y * view.height;
  for (const svg of viewerPanels.querySelectorAll("svg")) {
    svg.style.cssText = `left: ${left}px; top: ${top}px; width: ${view.width}px; height: ${view.height}px`;
  }
  placeTags(viewerPanels, FEW_BOXES_IN_VIEWER);
}

function moveBy(x, y) {
  view.x -= x / view.width;
  view.y -= y / view.height;
  draw();
}

// Zoom about a point of the screen, or else about the middle.
function zoomBy(factor, point) {
  const zoom = clamp(view.zoom * factor, 1, MAX_ZOOM);
  const shift = view.zoom / zoom - 1;
  const stage = point && document.elementFromPoint(point.x, point.y)?.closest(".stage")?.getBoundingClientRect();
  view.zoom = zoom;
  if (stage) moveBy(shift * (point.x - stage.x - stage.width / 2), shift * (point.y - stage.y - stage.height / 2));
  else draw();
}

// One pointer drags. Two also pinch.
function follow(event) {
  const before = pointers.get(event.pointerId);
  if (!before) return;
  const other = [...pointers.values()].find((pointer) => pointer !== before);
  pointers.set(event.pointerId, event);
  moveBy((event.x - before.x) / pointers.size, (event.y - before.y) / pointers.size);
  if (other) {
    const distance = (pointer) => Math.hypot(pointer.x - other.x, pointer.y - other.y) || 1;
    zoomBy(distance(event) / distance(before), { x: (event.x + other.x) / 2, y: (event.y + other.y) / 2 });
  }
}

// From the whole picture, head for an error that the filter chose.
function zoomIn() {
  const error = viewerPanels.querySelector("rect.chosen");
  if (error && view.zoom === 1) {
    const box = error.getBBox();
    const picture = error.ownerSVGElement.viewBox.baseVal;
    view.x = (box.x + box.width / 2 - picture.x) / picture.width;
    view.y = (box.y + box.height / 2 - picture.y) / picture.height;
  }
  zoomBy(ZOOM_STEP);
}

const actions = {
  close: () => viewer.close(),
  previous: () => step(-1),
  next: () => step(1),
  "zoom-in": zoomIn,
  "zoom-out": () => zoomBy(1 / ZOOM_STEP),
};
const KEYS = { ArrowLeft: "previous", ArrowRight: "next", "+": "zoom-in", "=": "zoom-in", "-": "zoom-out" };
const DIRECTIONS = { ArrowLeft: [1, 0], ArrowRight: [-1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] };

for (const button of document.querySelectorAll("figure button")) {
  button.addEventListener("click", () => show(button.closest("figure")));
}
for (const button of viewer.querySelectorAll("button")) button.addEventListener("click", actions[button.name]);
addEventListener("keydown", (event) => {
  if (!viewer.open || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.shiftKey && DIRECTIONS[event.key]) moveBy(...DIRECTIONS[event.key].map((sign) => 60 * sign));
  else actions[KEYS[event.key]]?.();
});
viewer.addEventListener("close", () => view.figure.querySelector("button").focus());
viewerPanels.addEventListener("wheel", (event) => {
  event.preventDefault();
  // A pinch on a touchpad comes as small turns of the wheel, with Ctrl.
  zoomBy(ZOOM_STEP ** clamp(-event.deltaY / (event.ctrlKey ? 60 : 300), -1, 1), event);
});
viewerPanels.addEventListener("dblclick", (event) => zoomBy(view.zoom > 1 ? 0 : 3, event));
viewerPanels.addEventListener("pointerdown", (event) => {
  viewerPanels.setPointerCapture(event.pointerId);
  pointers.set(event.pointerId, event);
});
viewerPanels.addEventListener("pointermove", follow);
viewerPanels.addEventListener("lostpointercapture", (event) => pointers.delete(event.pointerId));
addEventListener("resize", () => viewer.open && draw());
