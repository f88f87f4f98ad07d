// Sorting the tables, and keeping their headers in view.

function sortBy(header) {
  const column = header.cellIndex;
  const order = header.getAttribute("aria-sort");
  const isAscending = order ? order === "descending" : column === 0;
  for (const cell of header.parentElement.cells) cell.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", isAscending ? "ascending" : "descending");

  const sign = isAscending ? 1 : -1;
  const compare = (...rows) => {
    const texts = rows.map((row) => row.cells[column].textContent);
    if (column === 0) return sign * texts[0].localeCompare(texts[1], undefined, { numeric: true });
    const [first, second] = texts.map(parseFloat);
    // A cell without a number comes last in both orders.
    return isNaN(first) - isNaN(second) || sign * (first - second) || 0;
  };
  const body = header.closest("table").querySelector("tbody:last-of-type");
  body.append(...[...body.rows].sort(compare));
}

// In a box that scrolls sideways, a header sticks to the box and not to the window. So it is pushed down by hand.
function placeHeaders() {
  for (const box of document.querySelectorAll(".scroll")) {
    const fits = box.firstElementChild.offsetWidth <= box.clientWidth;
    box.classList.toggle("fits", fits);
    box.style.setProperty("--scrolled", `${fits ? 0 : Math.max(-box.getBoundingClientRect().top, 0)}px`);
  }
}

for (const header of document.querySelectorAll(".sortable thead th")) {
  header.addEventListener("click", () => sortBy(header));
}
for (const type of ["scroll", "resize", "toggle"]) addEventListener(type, placeHeaders, true);
placeHeaders();
