"""Questions and answers from the language reference that comes with Python, so that no data is downloaded."""

from pydoc_data.topics import topics


def questions():
    """For each section, a question about its title, and the first sentences of its text."""
    found = {}
    for text in topics.values():
        heading, *paragraphs = text.split("\n\n")
        prose = [" ".join(it.split()) for it in paragraphs if it[:1].isupper() and it.endswith(".")]
        if prose:
            answer = ". ".join(prose[0].split(". ")[:2]).rstrip(".") + "."
            found[f"Explain this part of Python: {heading.splitlines()[0]}"] = answer
    return sorted(found.items())
