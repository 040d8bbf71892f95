// The pages of releases 0.1 and 0.2 stored marks under the names of the folder and its images. This takes those over, once.

try {
  const earlierKey = `seg-uncertainty marks ${location.pathname} ${data.marksKey}`;
  const earlier = JSON.parse(localStorage.getItem(earlierKey));
  if (earlier) {
    const pictures = new Map(images.map(({ path, picture }) => [path, picture]));
    changeMarks((given) => {
      for (const [key, mark] of earlier) {
        const [path, ...region] = key.split(" ");
        if (pictures.has(path)) given.set([pictures.get(path), ...region].join(" "), mark);
      }
    });
    if (marks.kept) localStorage.removeItem(earlierKey);
  }
} catch {
  marks.kept = false;
}
