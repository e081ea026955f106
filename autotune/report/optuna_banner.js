"use strict";
// Runs inside optuna-dashboard's page: names the study's answer, and hides what would contradict it.
(() => {
  const banner = Object.assign(document.createElement("div"), { id: "autotune-answer" });
  banner.style.cssText =
    "position:fixed;inset:auto 0 0;z-index:2000;padding:6px 16px;background:#fff8ea;color:#1b2430;font:14px system-ui";
  const answer = document.createElement("strong");
  const back = Object.assign(document.createElement("a"), { href: "/", textContent: "The report" });
  banner.append(answer, " These charts show single runs, so their best trial may not be the winner. ", back, " weighs the repeats, and says what each knob is worth.");
  document.body.append(banner);
  document.body.style.paddingBottom = "64px";

  // Importances from a few trials, which the sampler chose, reflect its choices more than the knobs.
  new MutationObserver(() => {
    for (const title of document.querySelectorAll("h6")) {
      if (title.textContent === "Hyperparameter Importance") title.closest(".MuiCard-root").parentElement.style.display = "none";
    }
  }).observe(document.body, { childList: true, subtree: true });

  let search = null;
  const poll = async () => {
    const state = await fetch("/live").then((response) => response.json()).catch(() => ({}));
    answer.textContent = state.answer ?? state.reason ?? "The dashboard has stopped.";
    // Another budget changes which of the trials that this tab holds are feasible.
    if (search && state.search && state.search !== search) location.reload();
    search = state.search ?? search;
    setTimeout(poll, 2000);
  };
  poll();
})();
