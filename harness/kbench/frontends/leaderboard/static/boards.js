// Sorting and filtering of the boards. Without scripts, the page shows them all by rank.
"use strict";

const filters = document.getElementById("filters");
const boards = [...document.querySelectorAll(".board")];

function filter() {
  const wanted = Object.fromEntries(new FormData(filters));
  const words = wanted.words.toLowerCase().split(/\s+/);
  for (const board of boards) {
    const { problem, card } = board.dataset;
    const fits = ["", problem].includes(wanted.problem) && ["", card].includes(wanted.card);
    const rows = [...board.querySelector("tbody").rows];
    for (const row of rows) {
      const text = `${problem} ${card} ${row.textContent}`.toLowerCase();
      const kind = ["", row.dataset.kind].includes(wanted.kind);
      row.hidden = !(fits && kind && words.every((word) => text.includes(word)));
    }
    board.hidden = rows.every((row) => row.hidden);
  }
  document.getElementById("nothing").hidden = boards.some((board) => !board.hidden);
}

function sort(header) {
  const table = header.closest("table");
  const reversed = { ascending: "descending", descending: "ascending" };
  const order = reversed[header.getAttribute("aria-sort")] ?? header.dataset.first ?? "ascending";
  for (const other of header.parentElement.cells) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", order);

  const column = header.classList[0];
  const names = new Intl.Collator(undefined, { numeric: true });
  const compare = column === "name" ? names.compare : (a, b) => a - b;
  const sign = order === "ascending" ? 1 : -1;
  const keyed = [...table.tBodies[0].rows].map((row) => {
    const cell = row.querySelector(`.${column}`);
    return [column === "name" ? cell.textContent : cell?.dataset.value, row];
  });
  // A row without the figure goes last, in either order.
  keyed.sort(([a], [b]) => (a && b ? sign * compare(a, b) : !a - !b));
  for (const [, row] of keyed) table.tBodies[0].append(row);
}

filters.hidden = false;
filters.addEventListener("input", filter);
filters.addEventListener("submit", (event) => event.preventDefault());
window.addEventListener("pageshow", filter); // Going back restores the form's values.
for (const button of document.querySelectorAll(".board th button")) {
  button.addEventListener("click", () => sort(button.parentElement));
}
