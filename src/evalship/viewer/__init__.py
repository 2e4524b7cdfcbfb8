"""`evalship view`: stored runs, traces, reviews and audits, in a browser.

server                  the routes and the HTTP server
auth                    who may use them
pages                   what a page's function is given, and what it returns
labelling               the pages that a review and an audit share
the rest                one function for each page, which fills in a file from templates/
"""
