// A run's own page, which asks the Jupyter server for what is new about once a second.

async function askServer(question) {
  const text = JSON.stringify(question);
  const token = document.cookie.match(/\b_xsrf=([^;]*)/)?.[1] ?? "";
  const headers = { "X-XSRFToken": token };
  const response = await (question.what === "press"
    ? fetch(location.pathname, { method: "POST", body: text, headers })
    : fetch(`${location.pathname}?question=${encodeURIComponent(text)}`, { cache: "no-store", headers }));
  if (response.redirected) throw new Error("Reload the page, and log in again.");
  if (!response.ok) throw new Error((await response.text()).slice(0, 300));
  return response.text();
}

const pageView = showView(document.getElementById("view"), askServer, "The Jupyter server does not answer.");
for (;;) {
  await new Promise(requestAnimationFrame); // a hidden tab asks for nothing
  try {
    pageView.update(await askServer({ what: "parts", known: pageView.versions }));
  } catch (error) {
    pageView.lose(error instanceof TypeError ? undefined : error.message);
  }
  await new Promise((resolve) => setTimeout(resolve, 1000));
}
