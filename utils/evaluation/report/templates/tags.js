// Naming the boxes of a picture, at the size that it has on the screen. No tag covers another.

const TAG_HEIGHT = 14;
// Among more boxes than this, an error gets only its letter, unless the filter chose it.
const FEW_BOXES = 8;
const ruler = document.createElement("canvas").getContext("2d");
ruler.font = "600 11px system-ui, sans-serif";
const letters = new Map(
  [...document.querySelectorAll("#legend [data-letter]")].map((key) => [key.classList[1], key.dataset.letter]),
);

function sharedArea(a, b) {
  const width = Math.min(a.right, b.right) - Math.max(a.left, b.left);
  const height = Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top);
  return Math.max(width, 0) * Math.max(height, 0);
}

// Return the first place for a tag, above its box, below it or inside it, that hides no tag and little of any error.
function freePlace(text, box, stage, tags, errors) {
  const width = Math.ceil(ruler.measureText(text).width) + 6;
  const left = Math.max(Math.min(box.left, stage.right - width), stage.left);
  return [box.top - TAG_HEIGHT, box.bottom, Math.max(box.top, stage.top)]
    .map((top) => new DOMRect(left, top, width, TAG_HEIGHT))
    .filter((place) => place.top >= stage.top && place.bottom <= stage.bottom && place.right <= stage.right)
    .filter((place) => errors.every((error) => sharedArea(place, error) <= (error.width * error.height) / 3))
    .find((place) => !tags.some((tag) => sharedArea(place, tag)));
}

// Return the texts that a box may be tagged with, longest first.
function tagTexts(rect, boxes, fewBoxes) {
  const letter = letters.get(rect.classList[0]);
  const texts = letter ? [`${letter} · ${rect.textContent}`, letter] : [rect.textContent];
  if (rect.matches(".dimmed")) return boxes > FEW_BOXES ? [] : texts;
  return boxes > fewBoxes && !rect.matches(".chosen") ? texts.slice(1) : texts;
}

function placeTags(panels, fewBoxes = FEW_BOXES) {
  for (const element of panels.querySelectorAll(".stage")) {
    const stage = element.getBoundingClientRect();
    const boxes = [...element.querySelectorAll("rect")]
      .reverse()
      .sort((a, b) => a.matches(".dimmed") - b.matches(".dimmed"))
      .map((rect) => [rect, rect.getBoundingClientRect()])
      .filter(([, box]) => sharedArea(box, stage));
    const errors = boxes.filter(([rect]) => rect.matches("[data-errors]:not(.dimmed)")).map(([, box]) => box);
    const places = [];
    const tags = [];
    for (const [rect, box] of boxes) {
      for (const text of tagTexts(rect, boxes.length, fewBoxes)) {
        const place = freePlace(text, box, stage, places, errors);
        if (!place) continue;
        const tag = Object.assign(document.createElement("span"), { textContent: text, className: rect.classList });
        tag.style.cssText = `left: ${place.x - stage.x}px; top: ${place.y - stage.y}px; width: ${place.width}px`;
        places.push(place);
        tags.push(tag);
        break;
      }
    }
    element.querySelector(".tags").replaceChildren(...tags);
  }
}

// Cards are tagged as they come near the screen.
const nearScreen = new IntersectionObserver(
  (entries) => entries.filter((entry) => entry.isIntersecting).forEach((entry) => placeTags(entry.target)),
  { rootMargin: "100%" },
);

function retagCards() {
  nearScreen.disconnect();
  for (const panels of document.querySelectorAll("figure .panels")) nearScreen.observe(panels);
}

addEventListener("resize", retagCards);
