// Follows an earlier address, and keeps the line that it names.
location.replace(document.getElementById("moved").href + location.hash);
