// A report, which holds all that it will ever know.

showView(document.getElementById("view"), null).update(document.getElementById("parts").textContent);
