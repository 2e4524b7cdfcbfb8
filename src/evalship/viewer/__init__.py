"""`evalship view`: stored runs, traces and audits, in a browser.

server                  the routes and the HTTP server
auth                    who may use them
pages                   what a page's function is given, and what it returns
runs, traces, audit     one function for each page, which fills in a file from templates/
"""
