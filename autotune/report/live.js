"use strict";
// Follows the dashboard's server, and swaps in the report's new content when the study has moved on.
(() => {
  const POLL_MS = 1000;

  const placeOf = (details) => details.closest("tr")?.cells[0].textContent ?? "";

  async function poll() {
    const answer = await fetch("/live");
    const state = answer.status === 403 ? { reason: await answer.text() } : await answer.json();
    byId("running").replaceChildren(...(state.running ?? [state.reason]).map((line) => element("li", line)));
    if (!state.version || state.version === document.querySelector("main").dataset.version) return;
    const html = await (await fetch("/content")).text();
    const content = new DOMParser().parseFromString(html, "text/html").querySelector("main");
    if (!content) return;
    const shown = document.querySelector("main");
    for (const plot of shown.querySelectorAll(".plot")) Plotly.purge(plot);
    const opened = [...shown.querySelectorAll("details[open]")].map(placeOf);
    const scrolled = byId("trials")?.parentElement.scrollTop ?? 0;
    shown.replaceWith(content);
    for (const details of content.querySelectorAll("details")) details.open = opened.includes(placeOf(details));
    start();
    byId("trials")?.parentElement.scrollTo({ top: scrolled });
  }

  const stopped = () => byId("running").replaceChildren(element("li", "The dashboard's server does not answer."));
  const again = () => poll().catch(stopped).then(() => setTimeout(again, POLL_MS));
  again();
})();
