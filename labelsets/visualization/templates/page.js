// Tables are complete without this script, which only sorts and filters their rows.
for (const container of document.querySelectorAll(".long")) {
  const body = container.querySelector("tbody");
  const rows = [...body.rows];
  const search = container.querySelector("input");
  search.hidden = rows.length < 15;
  search.placeholder = `Find one of ${rows.length.toLocaleString("en")} classes`;
  search.oninput = () => {
    const query = search.value.toLowerCase();
    for (const row of rows) row.hidden = !row.cells[0].textContent.toLowerCase().includes(query);
  };
  const headers = [...container.querySelector("thead tr:last-child").cells];
  headers.forEach((header, column) => {
    header.tabIndex = 0;
    header.onkeydown = (event) => event.key === "Enter" && header.click();
    header.onclick = () => {
      const isAscending = header.ariaSort ? header.ariaSort === "descending" : column === 0;
      for (const other of headers) other.ariaSort = null;
      header.ariaSort = isAscending ? "ascending" : "descending";
      const keyedRows = rows.map((row) => [row.cells[column].textContent, row]);
      const toNumber = (text) => parseFloat(text.replaceAll(",", ""));
      const sign = isAscending ? 1 : -1;
      keyedRows.sort(([a], [b]) =>
        column ? isNaN(toNumber(a)) - isNaN(toNumber(b)) || sign * (toNumber(a) - toNumber(b)) : sign * a.localeCompare(b));
      body.replaceChildren(...keyedRows.map(([, row]) => row));
    };
  });
}
