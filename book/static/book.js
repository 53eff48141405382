// CSS cannot tell whether a table fits, so those that do not are marked here for book.css.
function stackWideTables() {
  for (const table of document.querySelectorAll("article table")) {
    const headers = [...table.querySelectorAll("thead th")].map((cell) => cell.textContent);
    for (const cell of table.querySelectorAll("tbody tr > *")) {
      cell.dataset.label ??= headers[cell.cellIndex];
    }
    table.classList.remove("stacked");
    const room = table.parentNode.clientWidth;
    // Three columns of prose do fit a phone, but with one word on each line.
    const cramped = !table.matches(".results") && room / headers.length < 140;
    table.classList.toggle("stacked", cramped || table.offsetWidth > room + 1);
  }
}

// A notebook cannot fold a cell of prose, so each solution's is moved into the fold of its code.
function foldSolutions() {
  for (const fold of document.querySelectorAll("article .cell > details")) {
    const prose = fold.parentNode.previousElementSibling;
    if (prose?.matches("p") && /^Solution \d+\./.test(prose.textContent)) {
      prose.firstElementChild.remove(); // The fold has its own title.
      prose.classList.add("solution");
      fold.querySelector("summary").after(prose);
    }
  }
}

addEventListener("DOMContentLoaded", foldSolutions);
addEventListener("resize", stackWideTables);
addEventListener("load", () => {
  stackWideTables();
  window.MathJax?.startup?.promise.then(stackWideTables);
});
