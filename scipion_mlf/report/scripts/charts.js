// The 2D charts, from the JSON of `convert_to_plotly` in charts.py.

// The buttons are listed explicitly, so that none can send data to a server.
const PLOTLY_CONFIG = {
  responsive: true,
  displaylogo: false,
  modeBarButtons: [["toImage", "resetScale2d"]],
  toImageButtonOptions: { scale: 3 },
};

const AXIS_STYLE = { showline: true, ticks: "outside", showgrid: false, zeroline: false, automargin: true, title: { standoff: 6 } };
const CHART_TEMPLATE = {
  layout: {
    font: { family: "system-ui, sans-serif", size: 12, color: "#333" },
    title: { font: { size: 13 } },
    margin: { l: 40, r: 12, t: 48, b: 40 },
    legend: { font: { size: 11 }, itemwidth: 30 },
    barmode: "overlay",
    bargap: 0.1,
    xaxis: AXIS_STYLE,
    yaxis: AXIS_STYLE,
  },
};

function readJson(element) {
  return JSON.parse(element.querySelector("script[type='application/json']").textContent);
}

// A chart is drawn when it comes near the window, because a page may have dozens.
const chartObserver = new IntersectionObserver(
  (entries) => {
    for (const { target, isIntersecting } of entries) {
      if (!isIntersecting) continue;
      chartObserver.unobserve(target);
      const { data, layout } = readJson(target);
      Plotly.newPlot(target, data, { ...layout, template: CHART_TEMPLATE }, PLOTLY_CONFIG);
    }
  },
  { rootMargin: "400px" },
);
document.querySelectorAll(".chart").forEach((element) => chartObserver.observe(element));
