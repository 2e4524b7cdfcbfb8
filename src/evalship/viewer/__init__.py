"""`evalship view`: stored runs, traces and audits, in a browser on this machine.

server                  the routes, who may use them, and the HTTP server
pages                   what a page's function is given, and what it returns
runs, traces, audit     one function for each page, which fills in a file from templates/
"""
