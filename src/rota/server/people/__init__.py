"""Users, teams and projects.

directory.py       the records, and how they are found
service.py         adds, changes and removes users; teams.py does so for teams and projects
accounts.py        looks up Unix accounts
account_watch.py   notices when a user's Unix account is deleted
lost_access.py     kills runs whose owner has lost access to what they use
sign_in/           authentication
install.py         builds the parts that need workspaces; ../subjects.py builds the others
routes.py          the API; pages.py and admin_pages.py are the console's pages
"""
