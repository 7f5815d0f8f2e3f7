"""Do captions of real photos get more complete and more correct, and is that the second reward's doing?"""
