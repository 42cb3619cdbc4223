// Shows each <time data-gpu-time> in the browser's time zone, also in content that arrives later. See hub/times.py.
(() => {
  "use strict";
  if (window.gpuLocalTimes) return;

  // "14:30", or "14:30 on 4 January" if that is not today. With data-gpu-time="date", "4 January at 14:30".
  function words(moment, isDateFirst) {
    const time = moment.toLocaleTimeString([], { timeStyle: "short" });
    const day = moment.toLocaleDateString("en-GB", { day: "numeric", month: "long" });
    if (isDateFirst) return `${day} at ${time}`;
    return moment.toDateString() === new Date().toDateString() ? time : `${time} on ${day}`;
  }

  // A script that compares fresh content with what is shown calls this on the fresh content first.
  window.gpuLocalTimes = (root = document) => {
    for (const element of root.querySelectorAll("time[data-gpu-time]")) {
      const text = words(new Date(element.dateTime), element.dataset.gpuTime === "date");
      element.title ||= element.textContent;
      if (element.textContent !== text) element.textContent = text;
    }
  };

  const showAll = () => window.gpuLocalTimes();
  new MutationObserver(showAll).observe(document.documentElement, { childList: true, subtree: true });
  setInterval(showAll, 60000); // After midnight, today is another day.
  showAll();
})();
