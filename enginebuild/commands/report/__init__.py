"""`report`: one HTML page about a spec's artifacts and its last build, or Markdown for a CI summary.

    contents.py     what a report says
    changes.py      its section on the change from the last lock
    html_page.py    the page, with figures.py, search_plot.py and colours.py
    markdown.py     the summary
    saving.py       write either to a file, and never over one of the user's

Names and errors come from models and specs, so all text is escaped at the point where it enters the markup.
"""
