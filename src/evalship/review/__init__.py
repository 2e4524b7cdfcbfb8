"""`evalship review`: how real traffic becomes golden cases.

logs, traffic    read requests from a file and from traces
runs             cuts a logged conversation into the turns that an app can be given
sampling         picks distinct and varied ones
queue            keeps them until someone decides
verdicts         checks a verdict, and writes its case and its label
screen           shows the queue in the labelling tool that it shares with `audit`
sheet, returned  write the queue as a workbook for an expert, and read it back
"""
