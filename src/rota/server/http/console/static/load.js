// Loads the page at this address with the session's secret, which only this origin can read.
// The request is synchronous, so that the browser parses the answer as the page itself.
{
  const request = new XMLHttpRequest();
  request.open("GET", location.href, false);
  request.setRequestHeader("Rota-Session", localStorage.getItem("rota-session") ?? "none");
  request.send();
  const type = request.getResponseHeader("Content-Type") ?? "";
  const answer = type === "application/json" ? JSON.parse(request.responseText) : { message: request.responseText };
  if (type.startsWith("text/html")) document.write(request.responseText);
  else if (answer.location) location.replace(answer.location);
  else document.documentElement.textContent = answer.message;
}
