"""promptfoo's configs as suites. None of a config's code is run.

config       its files, references and lines, and the list of what was left out
tests        its tests, from any format, with their variables filled in
templates    Nunjucks as Jinja
dialects     JavaScript's regexes and Ajv's schemas as ours
prompts, providers, assertions    each as its counterpart
grading      the checks and judges of one test
suites       all of those as files
"""

from evalship.suite.promptfoo.suites import Imported, import_promptfoo

__all__ = ["Imported", "import_promptfoo"]
