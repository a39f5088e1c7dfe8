"use strict";
// Sorts the report's tables, and draws each chart once it comes into view.

const DASHES = { solid: "solid", dashed: "dash", dotted: "dot" };
const OPTIONS = { responsive: true, displayModeBar: false, showTips: false };
const MOST_MARKED = 40; // points of a curve
const LOGARITHMIC_RANGE = 20; // the ratio of a parameter's extremes, from which its axis is one

// Plotly reads its labels as a subset of HTML.
const plain = (text) => text.replace(/[&<>]/g, (sign) => `&#${sign.charCodeAt(0)};`);

function sortBy(title) {
  const body = title.closest("table").tBodies[0];
  const sign = title.ariaSort === "ascending" ? -1 : 1;
  for (const other of title.parentNode.cells) other.ariaSort = null;
  title.ariaSort = sign > 0 ? "ascending" : "descending";
  const rows = [...body.rows].map((row) => [row, row.cells[title.cellIndex].textContent]);
  const numberIn = (text) => (text.includes("/") ? NaN : Number(text.split(" to ")[0]));
  const isNumeric = rows.every(([, text]) => !Number.isNaN(numberIn(text)));
  const compare = isNumeric
    ? (a, b) => numberIn(a) - numberIn(b)
    : new Intl.Collator("en", { numeric: true }).compare;
  rows.sort(([, a], [, b]) => !a - !b || sign * compare(a, b)); // Empty cells go last.
  body.append(...rows.map(([row]) => row));
}

function curves(runs, columns) {
  const traces = runs.map((run) => {
    const [x, y] = columns[run.number];
    return {
      x,
      y,
      mode: x.length < MOST_MARKED ? "lines+markers" : "lines",
      line: { color: run.colour, dash: DASHES[run.dash], width: 1.6 },
      marker: { size: 5 },
      meta: plain(run.run),
      hovertemplate: "%{meta}<br>step %{x:,}: %{y:.5~g}<extra></extra>",
    };
  });
  const shapes = runs.flatMap((run) =>
    [...new Set(run.restarts)].map((step) => ({
      type: "line",
      x0: step,
      x1: step,
      yref: "paper",
      y0: 0,
      y1: 1,
      line: { color: run.colour, width: 0.7, dash: "dot" },
    })),
  );
  return [traces, { shapes }];
}

function scoreAgainst(runs, place) {
  const scored = runs.filter((run) => run.best_value !== null);
  const values = scored.map((run) => run.config[place]);
  const isNumeric = values.every((value) => typeof value === "number");
  const least = Math.min(...values);
  const isWide = least > 0 && Math.max(...values) >= LOGARITHMIC_RANGE * least;
  const asText = (value) => plain(typeof value === "string" ? value : JSON.stringify(value));
  const trace = {
    x: isNumeric ? values : values.map(asText),
    y: scored.map((run) => run.best_value),
    text: scored.map((run) => plain(run.run)),
    mode: "markers",
    marker: { size: 9, color: scored.map((run) => run.colour) },
    hovertemplate: "%{text}<br>%{x}: %{y:.5~g}<extra></extra>",
  };
  const type = isNumeric ? (isWide ? "log" : "linear") : "category";
  return [[trace], { xaxis: { type, automargin: true, zeroline: false, exponentformat: "e" } }];
}

function enliven(section) {
  const data = JSON.parse(section.querySelector("script").textContent);
  const runs = data.runs.map((run, number) => ({ ...run, number, isShown: true }));
  const inView = new Set();

  function draw(chart) {
    const { kind, name } = chart.dataset;
    const shown = runs.filter((run) => run.isShown);
    const [traces, layout] =
      kind === "swept"
        ? scoreAgainst(shown, data.swept.indexOf(name))
        : curves(shown, data[kind][name]);
    const common = {
      margin: { l: 48, r: 8, t: 6, b: 28 },
      font: { size: 11 },
      showlegend: false,
      hovermode: "closest",
      uirevision: "keep the zoom",
      xaxis: { zeroline: false },
      yaxis: { zeroline: false, automargin: true, exponentformat: "e" },
    };
    Plotly.react(chart, traces, { ...common, ...layout }, OPTIONS);
  }

  const watcher = new IntersectionObserver(
    (entries) => {
      for (const { target, isIntersecting } of entries) {
        inView[isIntersecting ? "add" : "delete"](target);
        if (isIntersecting) draw(target);
      }
    },
    { rootMargin: "300px" },
  );
  section.querySelectorAll(".chart").forEach((chart) => watcher.observe(chart));
  section.addEventListener("change", ({ target }) => {
    runs[target.value].isShown = target.checked;
    inView.forEach(draw);
  });
}

document.querySelectorAll("section").forEach(enliven);
for (const title of document.querySelectorAll("th")) {
  title.addEventListener("click", () => sortBy(title));
}
